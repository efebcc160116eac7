description: Clean accuracy alone
