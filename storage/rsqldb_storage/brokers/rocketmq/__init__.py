"""RocketMQ, through a remoting client of our own."""
