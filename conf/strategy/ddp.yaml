defaults: [auto]

name: ddp
