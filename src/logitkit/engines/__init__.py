"""Running a model: `load`, and an Engine for each library. Those are imported at first use."""
