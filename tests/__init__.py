"""A regular package, so that a `tests` package that a dependency installs cannot shadow it in child processes."""
