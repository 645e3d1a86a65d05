"""The input of a matrix that was quantised with act-order."""
