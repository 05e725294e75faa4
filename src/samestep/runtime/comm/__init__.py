"""How the processes of a job talk: groups, joint calls and shared memory."""
