"""HTML pages, plots and spreadsheets, from plain values. Nothing here reads an artifact or imports torch."""
