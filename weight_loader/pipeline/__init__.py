"""Runs a plan. Loading, streaming, filling a model, swapping and converting all come through here.

options → selection → jobs → run → windows → lane (staging → plan → device)
"""
