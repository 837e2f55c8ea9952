"""Released `_target_`s of the loggers, which users may have named in their own YAML."""
