name: auto # one plain process, or DDP for several
timeout: 1800 # seconds that a rank waits for the others
