"""Faults in the data itself: samples or random draws that repeat, go missing or change."""
