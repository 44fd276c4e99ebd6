"""Images from folders, arrays and data sets, and how they are split."""
