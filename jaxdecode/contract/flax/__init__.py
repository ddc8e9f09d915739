"""Models from Flax modules. Flax itself is imported only once one is built."""
