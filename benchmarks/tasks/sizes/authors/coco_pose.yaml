# The authors' own cap, in the place of the one that our default takes at this size.
pmh:
  cap: 0.3
