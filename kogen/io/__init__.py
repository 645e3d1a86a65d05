"""Files and terminals: reading what users saved, and writing without harm to what is there."""
