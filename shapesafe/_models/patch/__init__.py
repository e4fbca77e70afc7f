"""`patch`: makes a model fix the sizes in its own `cat`, `stack` and `+`."""
