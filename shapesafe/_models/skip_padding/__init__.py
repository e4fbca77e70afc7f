"""`skip_padding`: a model's token-wise work runs on its real tokens alone."""
