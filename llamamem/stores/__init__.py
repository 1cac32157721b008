"""The back ends. `contract` says what one must do, and the repository builds on that."""
