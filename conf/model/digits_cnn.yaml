build: {_target_: gradmill.conf.digits_model.DigitsCNN}
checkpoint: ${digits:weights.pt}  # trained on first use
