"""The names under which configs know the tasks ``tables`` and ``folders``, whose code is ``pmh_lightning.domains``."""
