"""Makes a whole model take any size: `size_rule`, `any_size` and `explain`."""
