"""Holds what users define (flows, workflows, performers), and runs their callbacks."""
