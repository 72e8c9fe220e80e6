"""A look at a dataset before training: `check`, `show` and `bench`. Each takes what a `Loader` takes."""
