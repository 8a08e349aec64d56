"""Writers of a run's metrics, and the progress display."""
