from pytorch_lightning.loggers.logger import DummyLogger

Dashboard = DummyLogger
