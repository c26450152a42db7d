def all_of(r):
    return []
