"""Other trainers' lists of datasets, each as a `Mixture`."""
