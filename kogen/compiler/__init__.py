"""From a `BuildSpec` to a binary and its folder. The package is not called `build`, as `kogen.build` is a function."""
