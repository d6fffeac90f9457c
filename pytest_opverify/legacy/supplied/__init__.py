"""The modules that `--op-legacy` supplies. `imports.SUPPLIED` gives the names they go by."""
