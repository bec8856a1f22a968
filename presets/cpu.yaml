# The shipped values, for all but the model and the data that you chose.
