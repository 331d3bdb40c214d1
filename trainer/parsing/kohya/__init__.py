"""Commands and TOML files that were written for kohya's sd-scripts."""
