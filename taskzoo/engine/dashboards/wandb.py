from taskzoo.engine.loggers.wandb import GuardedWandbLogger

WandbDashboard = GuardedWandbLogger
