from fake_hub import folder, hub, pristine  # noqa: F401 (fixtures)
