from hypothesis import settings

# Generate the same examples on every run. There is no deadline, because the benchmarks measure speed.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
