"""Requests, pages and the loop: everything that is written once for every back end. Imports no framework."""
