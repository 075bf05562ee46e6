"""`AlignedDataModule` gives the same global batches on any layout, under any strategy."""
