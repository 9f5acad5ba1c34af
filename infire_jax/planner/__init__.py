"""`infire plan`: how a model would lie on cards that need not be here, from its config.json alone."""
