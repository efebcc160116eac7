from robustvit.cli import launch

if __name__ == "__main__":
    launch()
