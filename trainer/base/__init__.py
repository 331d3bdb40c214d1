"""What every layer uses: errors, seeds, the console, threads and byte stores."""
