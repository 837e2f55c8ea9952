"""Networks of other libraries, behind the tasks' Protocols."""
