"""Cases from calls that real programs have made: `record`, and `--op-replay`."""
