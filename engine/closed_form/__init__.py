"""Learning in closed form: the stored features of a frozen backbone, and the head solved from them."""
