"""Exports scikit-learn, XGBoost and LightGBM models, at float64 and with their columns' names."""
