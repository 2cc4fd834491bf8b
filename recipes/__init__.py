"""Scripts to run. As a package, they may share a name with a benchmark in one type check."""
