from killcord.adapters.claude_code.hook import main

if __name__ == "__main__":
    main()
