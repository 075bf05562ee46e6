"""Watch what a step changes outside its module, since the pipeline runs it several times for a batch."""
