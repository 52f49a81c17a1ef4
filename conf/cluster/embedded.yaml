# Ray starts and stops with the command, on this machine.
address: null
