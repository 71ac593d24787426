"""The real units on a modelled network, in virtual time."""
