"""Speed and memory benchmarks of jaxls and its peers, measured in the same run."""
