"""What training has to know of the models of Transformers and PEFT. Their files are known to `export`."""
