"""`predict --ray`: the driver lists images and writes predictions; actors run the model."""
