# One plain process, or DDP for several.
name: auto
timeout: 1800
