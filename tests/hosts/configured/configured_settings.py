from configurations import Configuration

from tests import settings

Base = type("Base", (Configuration,), {k: v for k, v in vars(settings).items() if k.isupper()})


class Development(Base):
    STAGE = "development"


class Production(Base):
    STAGE = "production"
