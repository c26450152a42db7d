"""``PMHCallback``: its settings, its schedule, its schemes and its checks."""
