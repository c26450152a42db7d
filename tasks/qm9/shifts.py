from functools import partial

from pmh_tasks.graphs import with_noise

#: Gaussian noise on each coordinate of each atom, in ångström.
SHIFTS = {f"noise_{sigma}": partial(with_noise, "pos", sigma) for sigma in (0.01, 0.02, 0.05, 0.1)}
