description: pyautoattack itself, for leaderboard figures; --eps changes the budget
cells:
  - {id: "official-{eps}", attack: autoattack-official, eps: 4/255}
